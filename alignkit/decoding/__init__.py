"""Decoders, one a file, on one batched session with a KV cache."""

from typing import TYPE_CHECKING

from alignkit.core.registry import Registry

if TYPE_CHECKING:
    from alignkit.decoding.decoder import Decoder

DECODERS: "Registry[type[Decoder]]" = Registry(
    "decoder",
    __name__,
    "alignkit.decoding.decoder:Decoder",
    greedy="greedy:Greedy",
    sample="sample:Sample",
    beam="beam:Beam",
    best_of_n="best_of_n:BestOfN",
    contrastive_search="contrastive_search:ContrastiveSearch",
    contrastive_decoding="contrastive_decoding:ContrastiveDecoding",
    look_back="look_back:LookBack",
    neurologic="neurologic:NeuroLogic",
    neurologic_astar="neurologic_astar:NeuroLogicAStar",
    cold="cold:COLD",
    gibbs="gibbs:Gibbs",
    rag="rag:RAG",
    npm="npm:NPM",
    cont="cont:ContRerank",
    das_local="das_local:DASLocal",
    das_global="das_global:DASGlobal",
    cooperative_beam="cooperative_beam:CooperativeBeam",
    coop_mcts="coop_mcts:CoopMCTS",
    chunked="chunked:Chunked",
    diffusion="diffusion:Diffusion",
    guided_diffusion="guided_diffusion:GuidedDiffusion",
)
