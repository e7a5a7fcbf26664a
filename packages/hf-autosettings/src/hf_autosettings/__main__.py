from hf_autosettings._cli.main import main

raise SystemExit(main())
