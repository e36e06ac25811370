"""Load a job's weights, and put together the `Run` that its method trains on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from accelerate import Accelerator, DistributedType
from torch import nn

from alignkit.api.train.resolved_recipe import ResolvedRecipe
from alignkit.config.schema import Model, Reward, Train
from alignkit.core.errors import UserError
from alignkit.core.groups import Group
from alignkit.core.hashing import fingerprint
from alignkit.decoding.sampler import LocalSampler
from alignkit.distributed.context import DistributedContext, sharded_loading
from alignkit.distributed.strategies.replicated import ReplicatedStrategy
from alignkit.distributed.strategies.strategy import Strategy
from alignkit.engine.learner import Learner
from alignkit.engine.reference import Reference
from alignkit.engine.run import Run
from alignkit.methods.rl.critic import ValueHead
from alignkit.models.loading import Loader, disable_dropout
from alignkit.models.locate import DISCRIMINATOR
from alignkit.models.network import Network
from alignkit.models.runner import ModelRunner, is_out_of_memory
from alignkit.research.gan.components import Adversary
from alignkit.research.gan.context import GANContext
from alignkit.research.retrieval.retriever import COMPANION, Retriever
from alignkit.rewards.classifiers import ClassifierScorer
from alignkit.rewards.combined import Rewards
from alignkit.rollouts.collector import CompletionGenerator, Rollouts
from alignkit.rollouts.component import Online


def assemble(
    resolved: ResolvedRecipe,
    rows: Iterable[Group],
    new_tokens: list[int],
    accelerator: Accelerator,
    ranks: DistributedContext,
) -> Run:
    recipe = resolved.recipe
    _require_same_commits(resolved, ranks)
    policy = _player(resolved, rows, new_tokens, accelerator, ranks)
    network = policy.network
    runners = {name: policy.of(module) for name, module in network.auxiliary.items() if isinstance(module, Network)}
    reference = Reference(policy, _reference_key(resolved, network, ranks), runners.get("reference"))
    run = Run(policy, reference, resolved.renderer, recipe.data.max_length, resolved.context)
    run.index = resolved.retrieval.index if resolved.retrieval else None
    writer = runners.get("writer", policy)
    if resolved.decoder:
        run.generator = CompletionGenerator(
            LocalSampler(writer, resolved.decoder, resolved.context), resolved.decoder.max_new_tokens, run.max_length
        )
    if run.generator and (online := resolved.online):
        names = list(online.rewards.models)
        online.rewards.connect(lambda name: runners[f"reward{names.index(name)}"], ranks)
        run.rollouts = Rollouts(run.generator, online.rewards, online.decoder.temperature)
    if resolved.adversary:
        with _explaining_memory():
            run.rivals = _rivals(resolved, resolved.adversary, new_tokens, accelerator, ranks)
        run.gan = _arena(resolved, writer, run.rivals[DISCRIMINATOR], resolved.adversary.scorer())
    elif resolved.method.other_writer:
        options = Reward(source=DISCRIMINATOR, chat_template_kwargs=resolved.template_defaults)
        run.gan = _arena(resolved, writer, policy, ClassifierScorer(options, resolved.files, resolved.tokenizer))
    return run


def _require_same_commits(resolved: ResolvedRecipe, ranks: DistributedContext) -> None:
    """Each rank asks the Hub for itself, and a branch may have moved between their requests."""
    commits_by_rank = ranks.gather([files.commit for files in resolved.models])
    for files, *commits in zip(resolved.models, *commits_by_rank, strict=True):
        if len(set(commits)) > 1:
            raise UserError(
                f"{files.base}: the ranks found different commits of it. Run again, or name one with `revision`."
            )


def _reference_key(resolved: ResolvedRecipe, network: Network, ranks: DistributedContext) -> str:
    """Names the cache of reference scores by all that decides their rounding, so that they equal the policy's.

    In bfloat16 that includes how the weights are held: trained ones are in float32, and a continued adapter is
    merged into them if all are trained.
    """
    weights = ranks.on_main(lambda: resolved.files.fingerprint)
    has_adapter = resolved.recipe.model.lora is not None
    embedding_dtype = network.transformer.get_input_embeddings().weight.dtype
    arithmetic = (network.dtype, resolved.recipe.model.quantization, ranks.device.type, network.packed)
    return fingerprint(weights, has_adapter, embedding_dtype, arithmetic)


def _arena(
    resolved: ResolvedRecipe, writer: ModelRunner, discriminator: Learner, scorer: ClassifierScorer
) -> GANContext:
    assert resolved.decoder is not None
    context = resolved.context
    if resolved.decoder.guided:  # each rank searches for its own prompts
        scorer.runner = discriminator.solo()
        context = replace(context, reward=Rewards.of(scorer))
    return GANContext(writer, resolved.decoder, context, resolved.recipe.data.max_length, discriminator, scorer)


def _rivals(
    resolved: ResolvedRecipe,
    adversary: Adversary,
    new_tokens: list[int],
    accelerator: Accelerator,
    ranks: DistributedContext,
) -> dict[str, Learner]:
    """Each has base weights of its own, since the policy's may be sharded."""
    options = adversary.train

    def learner(network: Network, options: Train) -> Learner:
        if options.activation_checkpointing:
            network.enable_activation_checkpointing()
        strategy = ReplicatedStrategy(disable_dropout(network), options, accelerator)
        return Learner(strategy, ranks, options.micro_batch_tokens, options.activation_checkpointing)

    loader = Loader(adversary.model, ranks.device, options.seed)
    names = [DISCRIMINATOR, *["reward_net"] * adversary.rival.reward_net]
    rivals = {name: learner(loader.trained_classifier(adversary.files, head_std=0.0), options) for name in names}
    if adversary.rival.rollout:  # it makes no steps, and so needs no moments
        copy = Loader(resolved.recipe.model, ranks.device, options.seed).trained_policy(resolved.files, new_tokens)
        rivals["rollout"] = learner(copy, options.model_copy(update={"optim": "sgd"}))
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
    resolved: ResolvedRecipe,
    rows: Iterable[Group],
    new_tokens: list[int],
    accelerator: Accelerator,
    ranks: DistributedContext,
) -> Learner:
    model, options, strategy = resolved.recipe.model, resolved.recipe.train, Strategy
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        from alignkit.distributed.strategies.zero import ZeroStrategy  # DeepSpeed is an extra

        strategy = ZeroStrategy
    # PEFT reads the rows of a sharded embedding on a GPU only.
    reads_rows = ranks.device.type == "cpu" and (
        new_tokens or resolved.files.adapter_settings.get("trainable_token_indices")
    )
    with _explaining_memory():
        with sharded_loading(accelerator, not reads_rows):
            network = _network(resolved, Loader(model, ranks.device, options.seed), rows, new_tokens)
        if options.activation_checkpointing:
            network.enable_activation_checkpointing()
        prepared = strategy(network, options, accelerator)
    return Learner(prepared, ranks, options.micro_batch_tokens, options.activation_checkpointing)


def _network(resolved: ResolvedRecipe, loader: Loader, rows: Iterable[Group], new_tokens: list[int]) -> Network:
    if resolved.design:
        return loader.trained_denoiser(resolved.files, new_tokens, resolved.design, rows)
    if resolved.method.trains_encoder:
        return loader.trained_encoder(resolved.files)
    if resolved.method.trains_classifier:
        classifier = loader.trained_classifier(resolved.files, resolved.method.head_std)
        if resolved.method.other_writer:
            classifier.auxiliary["writer"] = loader.policy(resolved.writer)
        return classifier
    policy = loader.trained_policy(resolved.files, new_tokens)
    if resolved.keeps_start:
        policy.auxiliary["reference"] = loader.reference(policy, resolved.files)
    if resolved.method.trains_projection:
        policy.auxiliary["projection"] = loader.projection(policy, resolved.files)
    if resolved.retrieval:
        plain = Loader(Model(name="-", dtype=resolved.recipe.model.dtype), loader.device)
        policy.auxiliary[COMPANION] = Retriever(
            resolved.retrieval.index, plain, resolved.files, resolved.recipe.train.seed
        )
    if resolved.online is None:
        return disable_dropout(policy) if resolved.adversary else policy
    for i, files in enumerate(resolved.online.rewards.models.values()):
        policy.auxiliary[f"reward{i}"] = loader.classifier(files)
    if resolved.online.critic:
        policy.auxiliary["critic"] = _critic(resolved, resolved.online, loader, policy)
    return disable_dropout(policy)


def _critic(resolved: ResolvedRecipe, online: Online, loader: Loader, policy: Network) -> nn.Module:
    assert online.critic is not None
    if not online.critic.separate:
        return ValueHead(policy.config.hidden_size)
    return loader.trained_classifier(online.critic_start or resolved.files, head_std=0.0)
