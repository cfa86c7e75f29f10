"""A NumPy reference for the synchronous algorithms, written from the rules in their docs.

Arrays have one row for each peer, which is a group of ranks that average gradients exactly.
"""

import numpy as np

WEIGHT_COUNT, STEP_COUNT, LEARNING_RATE, WEIGHT_DECAY = 37, 7, 0.1, 0.05


def compute_gradient(weights, rank, step):
    return weights - np.random.default_rng([rank, step]).normal(size=WEIGHT_COUNT)


def round_to_8_bits(values):
    low, high = values.min(), values.max()
    return low + np.floor((values - low) / (high - low) * 255 + 0.5) * (high - low) / 255


def compute_quantised_mean(rows):
    chunks = np.array_split(rows, len(rows), axis=1)
    means = [np.mean(list(map(round_to_8_bits, chunk)), axis=0) for chunk in chunks]
    return np.concatenate(list(map(round_to_8_bits, means)))


def list_shift_one_partners(peer_count, shift):
    half = peer_count // 2
    return [
        half + (shift + index) % half if index < half else (index - half - shift) % half
        for index in range(peer_count)
    ]


def simulate_training(
    name,
    averaging_groups,
    communication_interval=1,
    peer_selection_mode="all",
    warmup_steps=0,
    adamw=False,
):
    """Yields each peer's weights after each step of the algorithm `name`."""
    peer_count = len(averaging_groups)
    group_sizes = np.array([[len(ranks)] for ranks in averaging_groups])
    peer_factors = group_sizes * peer_count / group_sizes.sum()
    weights = np.tile(np.linspace(-1, 1, WEIGHT_COUNT), (peer_count, 1))
    published, momentum, second_moment = weights.copy(), 0, 0
    for step in range(STEP_COUNT):
        gradients = np.array(
            [
                np.mean([compute_gradient(row, rank, step) for rank in ranks], 0)
                for row, ranks in zip(weights, averaging_groups, strict=True)
            ]
        )
        is_due = step % communication_interval == 0
        if name == "bytegrad":
            weights = weights - LEARNING_RATE * compute_quantised_mean(gradients * peer_factors)
        elif name == "decentralized":
            if is_due and peer_selection_mode == "shift_one":
                partners = list_shift_one_partners(peer_count, step // communication_interval)
                weights = (weights + weights[partners]) / 2
            elif is_due:
                weights = np.tile(weights.mean(0), (peer_count, 1))
            weights = weights - LEARNING_RATE * gradients
        elif name == "low_precision_decentralized":
            weights = weights - LEARNING_RATE * gradients
            if is_due:
                left, right = np.roll(published, 1, 0), np.roll(published, -1, 0)
                deltas = weights + left / 3 + right / 3 - 5 * published / 3
                weights = published = published + np.array(list(map(round_to_8_bits, deltas)))
        else:
            assert name == "qadam"
            if adamw:
                weights = weights * (1 - LEARNING_RATE * WEIGHT_DECAY)
            else:
                gradients = gradients + WEIGHT_DECAY * weights
            if step < warmup_steps:
                mean_gradient = (gradients * peer_factors).mean(0)
                momentum = 0.9 * momentum + 0.1 * mean_gradient
                second_moment = 0.999 * second_moment + 0.001 * mean_gradient**2
                denominator = np.sqrt(second_moment / (1 - 0.999 ** (step + 1))) + 1e-8
            else:
                momentum = compute_quantised_mean((0.9 * momentum + 0.1 * gradients) * peer_factors)
            direction = momentum / (1 - 0.9 ** (step + 1)) / denominator
            weights = weights - LEARNING_RATE * np.clip(direction, -3, 3)
        yield weights
