from fxweld.cli import main

raise SystemExit(main())
