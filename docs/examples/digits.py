"""Train a convolutional network and a variational autoencoder, each through one replayed graph.

The data set ships with scikit-learn: Optical Recognition of Handwritten Digits (Alpaydin and
Kaynak).
"""

import argparse
from types import SimpleNamespace

import numpy as np
from sklearn import datasets, model_selection

import lazyad as la
from lazyad import nn

BATCH, LATENT = 64, 8


def load():
    """Return training images, held-out images, and the labels of each."""
    digits = datasets.load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    return model_selection.train_test_split(images, digits.target, test_size=0.25, random_state=0)


def layer(rng, shape, inputs, bias):
    weights = rng.normal(0, (2 / inputs) ** 0.5, shape).astype(np.float32)
    return SimpleNamespace(w=la.Parameter(weights), b=la.Parameter(np.zeros(bias, np.float32)))


def dense(rng, inputs, outputs):
    return layer(rng, (inputs, outputs), inputs, outputs)


def new_classifier(rng):
    first, second = (
        layer(rng, (16, 1, 3, 3), 9, (16, 1, 1)),
        layer(rng, (32, 16, 3, 3), 144, (32, 1, 1)),
    )
    return [first, second, dense(rng, 128, 10)]


def logits(net, x):
    for filters in net[:2]:
        x = nn.max_pool2d(nn.relu(nn.conv2d(x, filters.w, padding=1) + filters.b), 2)
    return x.reshape(-1, 128) @ net[2].w + net[2].b


def new_autoencoder(rng):
    sizes = {"read": (64, 64), "code": (64, 2 * LATENT), "expand": (LATENT, 64), "paint": (64, 64)}
    return SimpleNamespace(**{name: dense(rng, *size) for name, size in sizes.items()})


def negative_elbo(net, x):
    pixels = x.reshape(-1, 64)
    code = np.tanh(pixels @ net.read.w + net.read.b) @ net.code.w + net.code.b
    mean, log_scale = code[:, :LATENT], code[:, LATENT:]
    sample = la.random.normal(mean, np.exp(log_scale))
    painted = np.tanh(sample @ net.expand.w + net.expand.b) @ net.paint.w + net.paint.b
    divergence = 0.5 * (mean**2 + np.exp(2 * log_scale) - 1) - log_scale
    return np.mean(np.sum(nn.sigmoid_cross_entropy(painted, pixels), 1) + np.sum(divergence, 1))


def train(net, loss_of, arrays, device, rng, steps, rate):
    """Build the graph once. Each step assigns its leaves, replays it, and applies momentum."""
    batch = [la.constant(array[:BATCH]) for array in arrays]
    la.to_device([net, batch], device)
    loss = loss_of(*batch)
    optimiser = la.optimize.SGD(net, rate, momentum=0.9)
    for step in range(steps):
        chosen = rng.choice(len(arrays[0]), BATCH, replace=False)
        for leaf, array in zip(batch, arrays):
            leaf.value = array[chosen]
        loss.forward()  # the random nodes draw here
        loss.backward()
        optimiser.lr = rate * (1 - step / steps)
        optimiser.step()
    la.to_device(net, "cpu")


def main(device="cpu", steps=3000):
    rng, (seen, unseen, labels, answers) = np.random.default_rng(0), load()
    la.random.seed(0)
    images = la.placeholder((None, 1, 8, 8), np.float32, "images")

    net = new_classifier(rng)

    def loss(x, y):
        return np.mean(nn.sparse_softmax_cross_entropy(logits(net, x), y))

    train(net, loss, [seen, labels], device, rng, steps, 0.05)
    accuracy = np.mean(la.evaluate(np.argmax(logits(net, images), 1), {images: unseen}) == answers)
    print(f"classifier: {accuracy:.1%} of {len(unseen)} held-out digits")

    coder = new_autoencoder(rng)
    train(coder, lambda x: negative_elbo(coder, x), [seen], device, rng, steps, 0.004)
    bound = la.evaluate(negative_elbo(coder, images), {images: unseen})
    average = np.clip(seen.mean(0), 1e-3, None)
    baseline = -64 * np.mean(unseen * np.log(average) + (1 - unseen) * np.log1p(-average))
    print(f"autoencoder: {bound:.2f} nats per held-out digit; the mean image takes {baseline:.2f}")
    return accuracy, bound, baseline


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help='"cpu" or "cuda"')
    main(parser.parse_args().device)
