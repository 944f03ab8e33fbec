"""A whole family, as small as one can be. It says how many objects an image has."""

from ..record import Family, Option, Release

FAMILY = Family(
    __name__,
    "Toy",
    model_types=("toy",),
    releases={"toy-base": Release("toys/base", "0123abc")},
    loader="predictor:load_toy",
    adaptable=False,
    load_options=(Option("noun", "text", "what is counted"),),
    predict_options=(Option("at_most", "int", "the highest count"),),
    recipes={"Toy": "recipe:ToyRecipe"},
    train_options=(Option("power", "int", "of the error (2)", choices=(1, 2)),),
    untrained={"toy-tiny": "predictor:untrained"},
)
