"""Whether the Hub can be reached. On a node without a network, every request would wait out its retries."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

PROBE_SECONDS = 5


class _Connection:
    """Tests the connection to the Hub, and switches the Hub's libraries to their cache while it is down."""

    def __init__(self) -> None:
        #: The number of `falling_back_to_cache` blocks that are open.
        self._depth = 0
        #: Whether the Hub has been asked within the outermost block.
        self._probed = False
        #: Whether the offline mode is on because the Hub did not respond, and not because the user set it.
        self._forced_offline = False

    @contextmanager
    def falling_back_to_cache(self) -> Iterator[None]:
        """Allow the Hub's libraries to be put into offline mode until the outermost such block ends."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._probed = False
                self._force_offline(False)

    def probe_once(self) -> None:
        """Test the connection, once in a `falling_back_to_cache` block. Call this before reading from the Hub."""
        if self._depth and not self._probed:
            self.reachable()

    def reachable(self) -> bool:
        """Return whether the Hub responds now. It is False without a request if the user has set HF_HUB_OFFLINE."""
        from huggingface_hub import constants, get_session

        in_block = self._depth > 0
        was_forced = self._forced_offline
        self._probed = in_block
        self._force_offline(False)
        if constants.HF_HUB_OFFLINE:
            return False
        try:
            get_session().head(constants.ENDPOINT, timeout=PROBE_SECONDS, follow_redirects=False)
        except Exception:  # the HTTP library differs between the client's releases
            self._force_offline(in_block)
            if not was_forced:
                logger.info("The Hub cannot be reached: only what is in its cache can be used.")
            return False
        return True

    def _force_offline(self, offline: bool) -> None:
        if offline != self._forced_offline:
            self._forced_offline = offline
            for name in {"huggingface_hub.constants", "datasets.config"} & set(sys.modules):
                vars(sys.modules[name])["HF_HUB_OFFLINE"] = offline


HUB = _Connection()
