"""The built-in kernels, by the entry point of the environment."""

from reflectrl.rollouts.compiled import classic, swinging
from reflectrl.rollouts.compiled.driver import Kernel
from reflectrl.rollouts.compiled.jit import inlined
from reflectrl.tasks.envs import navigation, pong

inlined(navigation.scan)
CLASSIC, OURS = "gymnasium.envs.classic_control", "reflectrl.tasks.envs"
KERNELS = {
    f"{CLASSIC}.cartpole:CartPoleEnv": Kernel(classic.reset_cart_pole, classic.step_cart_pole, 4),
    f"{CLASSIC}.mountain_car:MountainCarEnv": Kernel(classic.reset_car, classic.step_car, 3),
    f"{CLASSIC}.continuous_mountain_car:Continuous_MountainCarEnv": Kernel(
        classic.reset_car, classic.step_continuous_car, 3
    ),
    f"{CLASSIC}.pendulum:PendulumEnv": Kernel(swinging.reset_pendulum, swinging.step_pendulum, 4, swinging.EXPONENT),
    f"{CLASSIC}.acrobot:AcrobotEnv": Kernel(swinging.reset_acrobot, swinging.step_acrobot, 8, swinging.EXPONENT),
    f"{OURS}.pong:Pong": Kernel(inlined(pong.reset), inlined(pong.step), pong.STATE_SIZE),
    f"{OURS}.navigation:Navigation": Kernel(inlined(navigation.reset), inlined(navigation.step), navigation.STATE_SIZE),
}
