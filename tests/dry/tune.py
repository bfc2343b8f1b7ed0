"""`moe-autotune` with the dry device's stand-ins in its trials: python -m tests.dry.tune ARGUMENT..."""

import sys

from moe_autotune import cli
from moe_autotune.offline import trial, trials
from tests import ENGINE_NAME

if sys.argv[1] == "trial":
    from tests.dry.stand_ins import stand_in

    del sys.argv[1]
    stand_in(ENGINE_NAME, lambda *args, **kwargs: None)
    trial.main()
else:
    trials.COMMAND = [sys.executable, "-m", "tests.dry.tune", "trial"]
    cli.main()
