"""Knowledge of other libraries: transformers' releases, PEFT, accelerate, TRL and DeepSpeed."""
