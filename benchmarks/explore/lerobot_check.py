"""The adapter of examples/explore_lerobot.py on LeRobot's own ACT and SmolVLA classes, with random weights.

Each is saved and loaded as a checkpoint. The check is that actions fit the robot, that a reset drops queued actions,
and that the prompt reaches the policy that reads one. It needs an environment with lerobot[smolvla].
"""

import tempfile

import numpy as np
import torch
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

SMALL = {
    "act": {"pretrained_backbone_weights": None, "n_encoder_layers": 1},
    "smolvla": {"num_vlm_layers": 2, "num_steps": 2, "resize_imgs_with_padding": (64, 64)},
}
BACKBONE = "HuggingFaceTB/SmolVLM-256M-Instruct"
OBSERVATION = {"pixels": np.full((64, 64, 3), 100, np.uint8), "agent_pos": np.ones(4, np.float32)}


def backbone(folder: str) -> str:
    """Save the smallest SmolVLM's shape and tokenizer, with the two token names that SmolVLA asks of it."""
    names = {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
    AutoConfig.from_pretrained(BACKBONE).save_pretrained(folder)
    AutoProcessor.from_pretrained(BACKBONE).save_pretrained(folder)
    AutoTokenizer.from_pretrained(BACKBONE, extra_special_tokens=names).save_pretrained(folder)
    return folder


def first_action(actor, prompt: str) -> np.ndarray:
    actor.reset()
    torch.manual_seed(0)
    return actor.act(OBSERVATION, prompt)


def main() -> None:
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors

    from examples.explore_lerobot import from_checkpoint

    features = {
        "input_features": {
            "observation.image": PolicyFeature(FeatureType.VISUAL, (3, 64, 64)),
            "observation.state": PolicyFeature(FeatureType.STATE, (4,)),
        },
        "output_features": {"action": PolicyFeature(FeatureType.ACTION, (2,))},
    }
    for kind, options in SMALL.items():
        with tempfile.TemporaryDirectory() as folder:
            options |= {"vlm_model_name": backbone(f"{folder}/backbone")} if kind == "smolvla" else {}
            config = make_policy_config(kind, device="cpu", chunk_size=4, n_action_steps=4, **features, **options)
            for part in (get_policy_class(kind)(config), *make_pre_post_processors(config)):
                part.save_pretrained(folder)
            actor = from_checkpoint(kind, folder)
        left, again, right = (first_action(actor, f"push the block {side}") for side in ("left", "left", "right"))
        assert left.shape == (2,) and np.isfinite(left).all() and np.array_equal(left, again)
        assert np.array_equal(left, right) == (kind == "act")
        print(f"{kind}: {left} and {right}")
