"""MAUVE (Pillutla et al., 2021) of two sets of embeddings.

This gives the value of `mauve.compute_mauve` with its defaults, and a test holds it to that. That function is not
called because it cannot pass an option to Faiss: MAUVE has 20 texts per cluster by design, Faiss prints a warning below
39, and it would do so for every bootstrap resample.
"""

import numpy as np

# The defaults of mauve-text.
SEED = 25
EXPLAINED_VARIANCE = 0.9
KMEANS_ITERATIONS = 500
KMEANS_RESTARTS = 5
CURVE_POINTS = 25
SCALING_FACTOR = 5


def mauve_score(human: np.ndarray, generated: np.ndarray) -> float:
    """The area under the divergence curve between two distributions. Both arguments are [texts, dimensions]."""
    # These come with the `metrics` extra.
    from mauve.compute_mauve import get_divergence_curve_for_multinomials
    from sklearn.metrics import auc

    cluster_count = max(2, round(min(len(human), len(generated)) / 10))
    clusters = _cluster(np.vstack([generated, human]), cluster_count)
    generated_histogram = np.bincount(clusters[: len(generated)], minlength=cluster_count) / len(generated)
    human_histogram = np.bincount(clusters[len(generated) :], minlength=cluster_count) / len(human)

    mixture_weights = np.linspace(1e-6, 1 - 1e-6, CURVE_POINTS)
    curve = get_divergence_curve_for_multinomials(human_histogram, generated_histogram, mixture_weights, SCALING_FACTOR)
    x, y = curve.T
    by_x = np.argsort(x)
    by_y = np.argsort(y)
    return float(0.5 * (auc(x[by_x], y[by_x]) + auc(y[by_y], x[by_y])))


def _cluster(embeddings: np.ndarray, cluster_count: int) -> np.ndarray:
    """Each embedding's cluster, from k-means on the leading principal components. [texts]"""
    import faiss
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import normalize

    embeddings = normalize(embeddings)
    pca = PCA(random_state=SEED + 1).fit(embeddings)
    explains_enough = np.cumsum(pca.explained_variance_ratio_) >= EXPLAINED_VARIANCE
    dimensions = int(np.argmax(explains_enough)) + 1
    points = pca.transform(embeddings)[:, :dimensions].astype(np.float32)

    kmeans = faiss.Kmeans(
        dimensions,
        cluster_count,
        niter=KMEANS_ITERATIONS,
        nredo=KMEANS_RESTARTS,
        update_index=True,
        seed=SEED + 2,
        min_points_per_centroid=1,  # it decides only whether Faiss warns
    )
    kmeans.train(points)
    _, clusters = kmeans.assign(points)
    return np.asarray(clusters)
