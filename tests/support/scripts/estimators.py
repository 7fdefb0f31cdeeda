"""Fits scikit-learn's estimators on `ndwire.numpy` arrays, and compares them with NumPy's fits.

It is a script, as SciPy reads a variable on import. Its arguments are the estimators' names, and
by default it takes every one that has the tag `array_api_support`.
"""

import sys
import traceback

import numpy
import sklearn
from sklearn.base import clone, is_regressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils import all_estimators, get_tags

import ndwire
import ndwire.numpy as np

# The settings that an estimator needs to be built, or to have the tag, and others worth trying.
SETTINGS = {
    "CalibratedClassifierCV": [
        {"estimator": LogisticRegression(), "method": "temperature", "cv": 2}
    ],
    "FeatureUnion": [{"transformer_list": [("a", StandardScaler()), ("b", MinMaxScaler())]}],
    "GaussianMixture": [
        {"n_components": 2, "init_params": start, "reg_covar": 0.5, "covariance_type": kind}
        for start, kind in [
            ("random", "full"),
            ("random_from_data", "tied"),
            ("random", "diag"),
            ("random_from_data", "spherical"),
        ]
    ],
    "GridSearchCV": [{"estimator": Ridge(), "param_grid": {"alpha": [0.1, 10]}, "cv": 2}],
    "Nystroem": [{"n_components": 10}],
    "PCA": [
        {"n_components": 3, "svd_solver": solver, "power_iteration_normalizer": "QR"}
        for solver in ("full", "covariance_eigh", "randomized")
    ],
    "RandomizedSearchCV": [
        {"estimator": Ridge(), "param_distributions": {"alpha": [0.1, 1, 10]}, "n_iter": 2, "cv": 2}
    ],
}
METHODS = (
    "decision_function",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "score_samples",
    "transform",
)


def tagged_estimators():
    for name, kind in all_estimators():
        for settings in SETTINGS.get(name, [{}]):
            try:
                estimator = kind(**settings)
                supported = get_tags(estimator).array_api_support
            except (TypeError, AttributeError):
                # It wraps an estimator that must be given.
                supported = False
            assert supported or name not in SETTINGS, name
            if supported:
                if "random_state" in estimator.get_params(deep=False):
                    estimator.set_params(random_state=0)
                yield name, estimator


def arguments_for(estimator):
    rng = numpy.random.default_rng(0)
    labels = rng.integers(0, 3, 90)
    x = rng.standard_normal((90, 5)) * [1, 2, 3, 4, 5] + labels[:, None]
    tags = get_tags(estimator)
    if not tags.input_tags.two_d_array:
        return (labels,)
    if tags.input_tags.pairwise:
        return x @ x.T, labels
    return x, numpy.exp(x[:, 0] / 4) + labels if is_regressor(estimator) else labels


def results(estimator, *arguments):
    """Returns the fitted arrays, and what each method gives."""
    model = clone(estimator).fit(*arguments)
    found = {
        name: value
        for name, value in vars(model).items()
        if name.endswith("_") and hasattr(value, "dtype")
    }
    found |= {name: getattr(model, name)(arguments[0]) for name in METHODS if hasattr(model, name)}
    if hasattr(model, "inverse_transform") and "transform" in found:
        found["inverse_transform"] = model.inverse_transform(found["transform"])
    if hasattr(model, "score"):
        found["score"] = model.score(*arguments)
    return found


def check(estimator):
    arguments = arguments_for(estimator)
    with sklearn.config_context(array_api_dispatch=True), ndwire.strict():
        wants = results(estimator, *arguments)
        gots = results(estimator, *map(np.asarray, arguments))
    assert gots.keys() == wants.keys()
    for name, want in wants.items():
        assert name not in METHODS or isinstance(gots[name], np.ndarray), name
        got = numpy.asarray(gots[name])
        numpy.testing.assert_allclose(got, want, 1e-6, 1e-8, err_msg=name, strict=True)


failed = False
with ndwire.connect():
    for name, estimator in tagged_estimators():
        if name in sys.argv[1:] or not sys.argv[1:]:
            try:
                check(estimator)
                print(name, "matches")
            except Exception:
                failed = True
                print(estimator, traceback.format_exc(), file=sys.stderr)
sys.exit(failed)
