from otx_opt.cli import main

main()
