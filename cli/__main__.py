from gres_gym_cli.app import main

main()
