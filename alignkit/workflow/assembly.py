"""Load a job's weights, and put together the `Run` that its method trains on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from accelerate import Accelerator, DistributedType
from torch import nn

from alignkit.config.schema import Model, Reward, Train
from alignkit.core.errors import UserError
from alignkit.core.groups import Group
from alignkit.core.hashing import fingerprint
from alignkit.decoding.sampler import LocalSampler
from alignkit.engine.arena import Arena
from alignkit.engine.backend import Backend
from alignkit.engine.cluster import Cluster, sharded_loading
from alignkit.engine.player import Player
from alignkit.engine.reference import Reference
from alignkit.engine.replica import Replica
from alignkit.engine.rollouts import Rollouts, Writer
from alignkit.engine.run import Run
from alignkit.models.critics import ValueHead
from alignkit.models.executor import Executor, is_out_of_memory
from alignkit.models.loading import Loader, disable_dropout
from alignkit.models.locate import DISCRIMINATOR
from alignkit.models.network import Network
from alignkit.retrieval.retriever import COMPANION, Retriever
from alignkit.rewards.classifiers import ClassifierScorer
from alignkit.rewards.combined import Rewards
from alignkit.workflow.adversary import Adversary
from alignkit.workflow.job import Job
from alignkit.workflow.online import Online


def assemble(job: Job, rows: Iterable[Group], new_tokens: list[int], accelerator: Accelerator, cluster: Cluster) -> Run:
    recipe = job.recipe
    _require_same_commits(job, cluster)
    policy = _player(job, rows, new_tokens, accelerator, cluster)
    network = policy.network
    executors = {name: policy.of(module) for name, module in network.companions.items() if isinstance(module, Network)}
    reference = Reference(policy, _reference_key(job, network, cluster), executors.get("reference"))
    run = Run(policy, reference, job.encoder, recipe.data.max_length, job.context)
    run.index = job.retrieval.index if job.retrieval else None
    writer = executors.get("writer", policy)
    if job.decoder:
        run.writer = Writer(LocalSampler(writer, job.decoder, job.context), job.decoder.max_new_tokens, run.max_length)
    if run.writer and (online := job.online):
        names = list(online.rewards.models)
        online.rewards.connect(lambda name: executors[f"reward{names.index(name)}"], cluster)
        run.rollouts = Rollouts(run.writer, online.rewards, online.decoder.temperature)
    if job.adversary:
        with _explaining_memory():
            run.rivals = _rivals(job, job.adversary, new_tokens, accelerator, cluster)
        run.arena = _arena(job, writer, run.rivals[DISCRIMINATOR], job.adversary.scorer())
    elif job.method.other_writer:
        options = Reward(source=DISCRIMINATOR, chat_template_kwargs=job.template_defaults)
        run.arena = _arena(job, writer, policy, ClassifierScorer(options, job.files, job.tokenizer))
    return run


def _require_same_commits(job: Job, cluster: Cluster) -> None:
    """Each rank asks the Hub for itself, and a branch may have moved between their requests."""
    commits_by_rank = cluster.gather([files.commit for files in job.models])
    for files, *commits in zip(job.models, *commits_by_rank, strict=True):
        if len(set(commits)) > 1:
            raise UserError(
                f"{files.base}: the ranks found different commits of it. Run again, or name one with `revision`."
            )


def _reference_key(job: Job, network: Network, cluster: Cluster) -> str:
    """Names the cache of reference scores by all that decides their rounding, so that they equal the policy's.

    In bfloat16 that includes how the weights are held: trained ones are in float32, and a continued adapter is
    merged into them if all are trained.
    """
    weights = cluster.on_main(lambda: job.files.fingerprint)
    has_adapter = job.recipe.model.lora is not None
    embedding_dtype = network.transformer.get_input_embeddings().weight.dtype
    arithmetic = (network.dtype, job.recipe.model.quantization, cluster.device.type, network.packed)
    return fingerprint(weights, has_adapter, embedding_dtype, arithmetic)


def _arena(job: Job, writer: Executor, discriminator: Player, scorer: ClassifierScorer) -> Arena:
    assert job.decoder is not None
    context = job.context
    if job.decoder.guided:  # each rank searches for its own prompts
        scorer.executor = discriminator.solo()
        context = replace(context, reward=Rewards.of(scorer))
    return Arena(writer, job.decoder, context, job.recipe.data.max_length, discriminator, scorer)


def _rivals(
    job: Job, adversary: Adversary, new_tokens: list[int], accelerator: Accelerator, cluster: Cluster
) -> dict[str, Player]:
    """Each has base weights of its own, since the policy's may be sharded."""
    options = adversary.train

    def player(network: Network, options: Train) -> Player:
        if options.activation_checkpointing:
            network.enable_activation_checkpointing()
        backend = Replica(disable_dropout(network), options, accelerator)
        return Player(backend, cluster, options.micro_batch_tokens, options.activation_checkpointing)

    loader = Loader(adversary.model, cluster.device, options.seed)
    names = [DISCRIMINATOR, *["reward_net"] * adversary.rival.reward_net]
    rivals = {name: player(loader.trained_classifier(adversary.files, head_std=0.0), options) for name in names}
    if adversary.rival.rollout:  # it makes no steps, and so needs no moments
        copy = Loader(job.recipe.model, cluster.device, options.seed).trained_policy(job.files, new_tokens)
        rivals["rollout"] = player(copy, options.model_copy(update={"optim": "sgd"}))
    return rivals


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError("The weights do not fit in memory. Set model.quantization=nf4, or use ZeRO-3.") from None


def _player(
    job: Job, rows: Iterable[Group], new_tokens: list[int], accelerator: Accelerator, cluster: Cluster
) -> Player:
    model, options, backend = job.recipe.model, job.recipe.train, Backend
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        from alignkit.engine.zero import ZeroBackend  # DeepSpeed is an extra

        backend = ZeroBackend
    # PEFT reads the rows of a sharded embedding on a GPU only.
    reads_rows = cluster.device.type == "cpu" and (
        new_tokens or job.files.adapter_settings.get("trainable_token_indices")
    )
    with _explaining_memory():
        with sharded_loading(accelerator, not reads_rows):
            network = _network(job, Loader(model, cluster.device, options.seed), rows, new_tokens)
        if options.activation_checkpointing:
            network.enable_activation_checkpointing()
        prepared = backend(network, options, accelerator)
    return Player(prepared, cluster, options.micro_batch_tokens, options.activation_checkpointing)


def _network(job: Job, loader: Loader, rows: Iterable[Group], new_tokens: list[int]) -> Network:
    if job.design:
        return loader.trained_denoiser(job.files, new_tokens, job.design, rows)
    if job.method.trains_encoder:
        return loader.trained_encoder(job.files)
    if job.method.trains_classifier:
        classifier = loader.trained_classifier(job.files, job.method.head_std)
        if job.method.other_writer:
            classifier.companions["writer"] = loader.policy(job.writer)
        return classifier
    policy = loader.trained_policy(job.files, new_tokens)
    if job.keeps_start:
        policy.companions["reference"] = loader.reference(policy, job.files)
    if job.method.trains_projection:
        policy.companions["projection"] = loader.projection(policy, job.files)
    if job.retrieval:
        plain = Loader(Model(name="-", dtype=job.recipe.model.dtype), loader.device)
        policy.companions[COMPANION] = Retriever(job.retrieval.index, plain, job.files, job.recipe.train.seed)
    if job.online is None:
        return disable_dropout(policy) if job.adversary else policy
    for i, files in enumerate(job.online.rewards.models.values()):
        policy.companions[f"reward{i}"] = loader.classifier(files)
    if job.online.critic:
        policy.companions["critic"] = _critic(job, job.online, loader, policy)
    return disable_dropout(policy)


def _critic(job: Job, online: Online, loader: Loader, policy: Network) -> nn.Module:
    assert online.critic is not None
    if not online.critic.separate:
        return ValueHead(policy.config.hidden_size)
    return loader.trained_classifier(online.critic_start or job.files, head_std=0.0)
