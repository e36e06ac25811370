"""One file a method. Each holds its options and its algorithm, and nothing else."""

from typing import TYPE_CHECKING

from alignkit.core.registry import Registry

if TYPE_CHECKING:
    from alignkit.engine.method import Method

METHODS: "Registry[type[Method]]" = Registry(
    "method",
    __name__,
    "alignkit.engine.method:Method",
    sft="likelihood.sft:SFT",
    dpo="preference.dpo:DPO",
    simpo="preference.simpo:SimPO",
    orpo="preference.orpo:ORPO",
    kto="preference.kto:KTO",
    reward_model="preference.reward_model:RewardModel",
    ppo="rl.ppo:PPO",
    grpo="rl.grpo:GRPO",
    rloo="rl.rloo:RLOO",
    unlikelihood="likelihood.unlikelihood:Unlikelihood",
    sequence_unlikelihood="likelihood.sequence_unlikelihood:SequenceUnlikelihood",
    simctg="likelihood.simctg:SimCTG",
    raml="likelihood.raml:RAML",
    cont="likelihood.cont:CoNT",
    discriminator="adversarial.discriminator:Discriminator",
    selfgan="adversarial.selfgan:SelfGAN",
    gcn="adversarial.gcn:GCN",
    seqgan="adversarial.seqgan:SeqGAN",
    scratchgan="adversarial.scratchgan:ScratchGAN",
    rankgan="adversarial.rankgan:RankGAN",
    coldgan="adversarial.coldgan:ColdGAN",
    gumbel_gan="adversarial.gumbel_gan:GumbelGAN",
    relgan="adversarial.relgan:RelGAN",
    fm_gan="adversarial.fm_gan:FMGAN",
    rebar_gan="adversarial.rebar_gan:RebarGAN",
    chunked_gan="adversarial.chunked_gan:ChunkedGAN",
    reward_gan="adversarial.reward_gan:RewardGAN",
    mdlm="diffusion.mdlm:MDLM",
    ardm="diffusion.ardm:ARDM",
    d3pm="diffusion.d3pm:D3PM",
    multinomial_diffusion="diffusion.multinomial_diffusion:MultinomialDiffusion",
    diffusion_lm="diffusion.diffusion_lm:DiffusionLM",
    soft_masked="diffusion.soft_masked:SoftMasked",
    diffuseq="diffusion.diffuseq:DiffuSeq",
    genie="diffusion.genie:GENIE",
    codefusion="diffusion.codefusion:CodeFusion",
    ar_diffusion="diffusion.ar_diffusion:ARDiffusion",
    ssd_lm="diffusion.ssd_lm:SSDLM",
    tess="diffusion.tess:TESS",
    rag="retrieval.rag:RAG",
    npm="retrieval.npm:NPM",
)
