"""The settings of one run on a test function."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from reflectrl.models.settings import ModelSettings

FunctionName = Literal["ackley", "rastrigin", "levy", "weierstrass", "salomon"]
Optimiser = Literal["props", "gradient-descent", "adam", "random"]


class FunctionSettings(ModelSettings):
    task: FunctionName
    method: Optimiser
    dimensions: int = Field(2, ge=1, le=1000, description="The number of the function's variables.")
    iterations: int = Field(100, ge=1, le=10**6, description="The steps that a method takes.")
    seed: int = Field(0, ge=0)
    learning_rate: float = Field(0.1, gt=0, description="The step size of `gradient-descent` and `adam`.")

    @classmethod
    def _calls_model(cls, values: dict[str, Any]) -> bool:
        return values.get("method") == "props"

    @model_validator(mode="after")
    def _props_has_a_model(self) -> Self:
        if self.method == "props" and self.model == "none":
            raise ValueError("props needs a model. Set model")
        return self
