"""What the Accelerate and transformers adapters share."""

from accelerators.integrations._huggingface.private import TABLE
from accelerators.integrations._private import require

require("accelerate", TABLE)
