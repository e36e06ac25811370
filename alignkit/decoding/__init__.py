"""The common decoders, the batched session with a KV cache that they run on, and the registry of all decoders."""

from typing import TYPE_CHECKING

from alignkit.core.registry import Registry

if TYPE_CHECKING:
    from alignkit.decoding.decoder import Decoder

DECODERS: "Registry[type[Decoder]]" = Registry(
    "decoder",
    {
        "greedy": "alignkit.decoding.greedy:Greedy",
        "sample": "alignkit.decoding.sample:Sample",
        "beam": "alignkit.decoding.beam:Beam",
        "best_of_n": "alignkit.decoding.best_of_n:BestOfN",
        "contrastive_search": "alignkit.research.contrastive.contrastive_search:ContrastiveSearch",
        "contrastive_decoding": "alignkit.research.contrastive.contrastive_decoding:ContrastiveDecoding",
        "look_back": "alignkit.research.contrastive.look_back:LookBack",
        "neurologic": "alignkit.research.search.neurologic:NeuroLogic",
        "neurologic_astar": "alignkit.research.search.neurologic_astar:NeuroLogicAStar",
        "cold": "alignkit.research.search.cold:COLD",
        "gibbs": "alignkit.research.search.gibbs:Gibbs",
        "rag": "alignkit.research.retrieval.rag_decoder:RAG",
        "npm": "alignkit.research.retrieval.npm_decoder:NPM",
        "cont": "alignkit.research.contrastive.cont_decoder:ContRerank",
        "das_local": "alignkit.research.gan.decoders.das_local:DASLocal",
        "das_global": "alignkit.research.gan.decoders.das_global:DASGlobal",
        "cooperative_beam": "alignkit.research.gan.decoders.cooperative_beam:CooperativeBeam",
        "coop_mcts": "alignkit.research.gan.decoders.coop_mcts:CoopMCTS",
        "chunked": "alignkit.research.gan.decoders.chunked:Chunked",
        "diffusion": "alignkit.research.diffusion.decoder:Diffusion",
        "guided_diffusion": "alignkit.research.diffusion.guided_decoder:GuidedDiffusion",
    },
    base_class="alignkit.decoding.decoder:Decoder",
)
