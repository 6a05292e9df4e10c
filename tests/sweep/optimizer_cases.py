"""A use of each optimizer and learning-rate schedule that Keras exports."""

from keras import optimizers
from keras.optimizers import schedules

RATE = 0.01

# Each optimizer's settings. The schedules are spread over them.
OPTIMIZERS = {
    "Adadelta": lambda: {"learning_rate": 1.0, "clipnorm": 0.2},
    "Adafactor": lambda: {"learning_rate": 0.05},
    "Adagrad": lambda: {"learning_rate": schedules.CosineDecay(RATE, 4, warmup_target=0.05, warmup_steps=1)},
    "Adam": lambda: {"learning_rate": schedules.CosineDecayRestarts(RATE, 2), "amsgrad": True},
    "Adamax": lambda: {"learning_rate": schedules.ExponentialDecay(RATE, 2, 0.5, staircase=True)},
    "AdamW": lambda: {"learning_rate": schedules.InverseTimeDecay(RATE, 1, 0.5), "global_clipnorm": 0.2},
    "Ftrl": lambda: {"learning_rate": 0.1, "l1_regularization_strength": 0.01, "gradient_accumulation_steps": 2},
    "Lamb": lambda: {"learning_rate": schedules.PiecewiseConstantDecay([1], [RATE, 0.05])},
    "Lion": lambda: {"learning_rate": schedules.PolynomialDecay(RATE, 2, cycle=True)},
    "LossScaleOptimizer": lambda: {"inner_optimizer": optimizers.Adam(RATE), "dynamic_growth_steps": 2},
    "MultiOptimizer": lambda: {
        "optimizer_map": optimizers.OptimizerMap(optimizers.SGD(0.1), {".*kernel": optimizers.Adam(RATE)})
    },
    "Muon": lambda: {"learning_rate": RATE},
    "Nadam": lambda: {"learning_rate": RATE, "weight_decay": 0.1, "use_ema": True, "ema_overwrite_frequency": 2},
    "RMSprop": lambda: {"learning_rate": RATE, "momentum": 0.5, "centered": True},
    "ScheduleFreeAdamW": lambda: {"learning_rate": RATE, "warmup_steps": 2},
    "SGD": lambda: {"learning_rate": 0.1, "momentum": 0.9, "nesterov": True, "clipvalue": 0.05},
}
