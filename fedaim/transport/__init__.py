"""All that knows Flower: the two apps, the grids and masking. Its internals tie fedaim to one minor version of flwr."""

import logging
import os
import warnings

# Flower reads these when it is imported or starts, and nothing here should call home.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
# The set intersection library pins a protobuf that warns once for each of Flower's message files.
warnings.filterwarnings("ignore", "Protobuf gencode version")
# Flower's log would repeat ours, and could quote what a site sent.
logging.getLogger("flwr").disabled = True
