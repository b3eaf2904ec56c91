"""The MuJoCo back end, which plays many episodes of Gymnasium's MuJoCo tasks at a time."""
