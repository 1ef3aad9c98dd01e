import logging

import torch  # noqa: F401  It sets up the logger below.

# pytest listens to each logger that does not propagate. If this one has a listener, PyTorch writes
# out a whole stack for every tensor that it traces.
logging.getLogger("torch.__trace").propagate = True
