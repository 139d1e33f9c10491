"""LightGBM, through its scikit-learn interface, on customers who are hard to predict while new.

python examples/lightgbm_slices.py
"""

import lightgbm
import numpy as np
import pandas as pd

from observer import Objective
from observer.integrations.lightgbm import ObserverCallback

random = np.random.default_rng(0)
customers = pd.DataFrame({"months": random.uniform(0, 36, 6000), "visits": random.poisson(8, 6000)})
leaves = np.where(customers["months"] < 6, random.random(6000) < 0.5, customers["visits"] < 6)
valid = customers[4000:], leaves[4000:]

callback = ObserverCallback("churn", objective=Objective("valid_0/binary_logloss", patience=10), slices=valid)
model = lightgbm.LGBMClassifier(n_estimators=500, verbosity=-1)
model.fit(customers[:4000], leaves[:4000], eval_X=valid[0], eval_y=valid[1], callbacks=[callback])
