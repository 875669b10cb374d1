from kubectl_nrl.main import main

main()
