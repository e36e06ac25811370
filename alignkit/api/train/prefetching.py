"""`alignkit prefetch`: download and tokenise, so that the run needs no network."""

import logging
from dataclasses import dataclass, field

from alignkit.api.label.labelling import Labelling
from alignkit.api.train.resolved_recipe import ResolvedRecipe
from alignkit.data.tokenised import tokenise
from alignkit.models.locate import download_weights

logger = logging.getLogger(__name__)


@dataclass
class Prefetcher:
    #: The commit of each Hub model that is in the cache.
    models: dict[str, str] = field(default_factory=dict)
    #: Rows that are tokenised.
    rows: int = 0

    def __call__(self, work: ResolvedRecipe | Labelling) -> None:
        """Creating the work has fetched its data sets and tokenizers."""
        for files in work.models:
            if files.commit and self.models.get(files.base) != files.commit:
                logger.info("Fetching %s.", files.base)
                download_weights(files)
                self.models[files.base] = files.commit
        if isinstance(work, ResolvedRecipe):
            self.rows += sum(len(tokenise(s, work.selector, work.recipe.data.num_proc)) for s in work.datasets.values())
