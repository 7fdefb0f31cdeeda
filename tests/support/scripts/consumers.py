"""scikit-learn and SciPy on remote arrays. It is a script, as they read a variable on import."""

import numpy as np
import scipy.fft
import scipy.special
import scipy.stats
import sklearn
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

import ndwire


def classify(x, y):
    model = LinearDiscriminantAnalysis().fit(x, y)
    return model.coef_, model.predict(x), model.predict_proba(x), abs(model.transform(x))


def regress(x, y):
    model = Ridge().fit(x, x[:, 0] - 2 * x[:, 1] + y)
    return model.coef_, model.intercept_, model.predict(x)


def project(x, y):
    model = PCA(3).fit(x)
    return model.explained_variance_, model.inverse_transform(model.transform(x))


USES = {
    "PCA": project,
    "PCA of all components": lambda x, y: [PCA().fit_transform(x[:100])],
    "PCA, randomised": lambda x, y: [
        PCA(2, random_state=0).fit(x.reshape(100, 800)).explained_variance_
    ],
    "Ridge": regress,
    "LinearDiscriminantAnalysis": classify,
    "StandardScaler": lambda x, y: [StandardScaler().fit_transform(x)],
    "rfft": lambda x, y: [scipy.fft.rfft(x, axis=0)],
    "zscore": lambda x, y: [scipy.stats.zscore(x)],
    "softmax": lambda x, y: [scipy.special.softmax(x, axis=1)],
    "special": lambda x, y: [f(x) for f in (scipy.special.erf, scipy.special.expit)],
}

rng = np.random.default_rng(0)
labels = rng.integers(0, 3, 4000)
data = rng.standard_normal((4000, 20)) * np.linspace(1, 3, 20) + labels[:, None] ** [
    1,
    2,
] @ rng.random((2, 20))

with ndwire.local() as client:
    for dtype, tolerance in (("float64", 1e-9), ("float32", 2e-3)):
        for name, use in USES.items():
            x = data.astype(dtype)
            wants = use(x, labels)
            before = client.stats().bytes_received
            with sklearn.config_context(array_api_dispatch=True):
                results = use(client.put(x), client.put(labels))
            received = client.stats().bytes_received - before
            assert received < x.nbytes / 50, (name, received)
            for got, want in zip(results, wants, strict=True):
                assert isinstance(got, ndwire.RemoteArray), name
                np.testing.assert_allclose(got.numpy(), want, tolerance, tolerance, err_msg=name)
            print(name, dtype, "matches")
