"""The flow and its tools against simulations whose truth is known."""

from common import quiet
from truths import bifurcation, doubling, drift, false_positives, from_counts, long_course, parting_arms, second_sample

if __name__ == "__main__":
    quiet()
    flows = (drift, second_sample, doubling, parting_arms, long_course)
    for experiment in (*flows, bifurcation, from_counts, false_positives):
        print(experiment.__name__, {name: round(float(value), 3) for name, value in experiment().items()}, flush=True)
