import json
import sys

from hf_autosettings._trainer.train import main

main(json.loads(sys.argv[1]))
