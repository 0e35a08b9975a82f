"""Mixtures of a given size against fvGP's GGMP at K = 5: held-out log loss, and time."""

from benchmarks.harness import arguments, digits, header, isolated, once, row
from benchmarks.stations import SETS, fvgp, ggmp_prediction, ggmp_workflow, split


def fit_mixture(data, components):
    import fvgp_jax as fv

    def call():
        return fv.fit_mixture(fv.Stations.from_groups(data.x, data.samples), components)

    first, fitted = once(call)
    loss = -data.mean_score(fv.predict_mixture(fitted, data.x_test).log_prob)
    return {"first": first, "later": once(call)[0], "loss": loss}


def our_class(data):
    from fvgp_jax import ggmp

    first, model = once(lambda: ggmp_workflow(ggmp, data))
    later = once(lambda: ggmp_workflow(ggmp, data))[0]
    return {"first": first, "later": later, "mixture": ggmp_prediction(model, data.x_test)}


def main():
    args = arguments(__doc__, data=True, sets=SETS)
    names = ["fvGP, default", "fvGP, fitted start", "our GGMP", "fit_mixture, K = 8"]
    header("log loss", *names)
    timed = {}
    for name in args.sets:
        data = split(args.data, name)
        results = [isolated(fvgp, data, fitted, threads=1) for fitted in (False, True)]
        results.append(isolated(our_class, data))
        losses = [data.log_loss(*result["mixture"]) for result in results]
        results.append(isolated(fit_mixture, data, 8))
        row(name, *(f"{loss:.3f}" for loss in (*losses, results[-1]["loss"])))
        if name == "i94_traffic":
            timed = dict(zip(names, results, strict=True))
            timed["fit_mixture, K = 5"] = isolated(fit_mixture, data, 5)
    header("i94_traffic", "first, s", "later, s")
    for name, result in timed.items():
        row(name, digits(result.get("first", result["later"])), digits(result["later"]))


if __name__ == "__main__":
    main()
