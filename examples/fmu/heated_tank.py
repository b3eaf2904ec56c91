"""A stand-in for an FMU from a modelling tool: water flows through a heated tank, past a slow thermometer.

pythonfmu build --file heated_tank.py      writes HeatedTank.fmu
"""

from xml.etree.ElementTree import Element

from pythonfmu import DefaultExperiment, Fmi2Causality, Fmi2Slave, Fmi2Variability, Real

WATER = 4.18  # kJ/(kg K)
VARIABLES = {  # causality, start, description, and the attributes of its type
    "heater": ("input", 0.0, "Power of the heater", {"unit": "kW", "min": "0", "max": "30"}),
    "flow": ("input", 0.1, "Water drawn from the tank", {"unit": "kg/s", "min": "0", "max": "0.3"}),
    "outlet": ("output", 15.0, "Temperature at the outlet", {"unit": "degC"}),
    "water": ("local", 15.0, "Temperature in the tank", {"unit": "degC"}),
    "inlet": ("parameter", 15.0, "Temperature of the supply", {"unit": "degC", "min": "0", "max": "40"}),
    "mass": ("parameter", 20.0, "Water in the tank", {"unit": "kg", "min": "1"}),
    "lag": ("parameter", 15.0, "Time constant of the thermometer", {"unit": "s", "min": "1"}),
}


class HeatedTank(Fmi2Slave):
    description = "A flow-through water heater."
    default_experiment = DefaultExperiment(start_time=0, stop_time=600, step_size=5)

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        for name, (causality, start, description, _) in VARIABLES.items():
            setattr(self, name, start)
            fixed = Fmi2Variability.fixed if causality == "parameter" else None
            self.register_variable(
                Real(name, causality=Fmi2Causality[causality], variability=fixed, description=description)
            )

    def exit_initialization_mode(self):
        self.water = self.outlet = self.inlet

    def do_step(self, current_time, step_size):
        for _ in range(5):
            self.water += step_size / 5 * (self.heater / WATER + self.flow * (self.inlet - self.water)) / self.mass
            self.outlet += step_size / 5 * (self.water - self.outlet) / self.lag
        if self.water >= 100:
            raise ArithmeticError("The water boils.")
        return True

    def to_xml(self, model_options=None):
        root = super().to_xml(model_options or {})
        for variable in root.iter("ScalarVariable"):
            variable.find("Real").attrib.update(VARIABLES[variable.get("name")][3])
        units = Element("UnitDefinitions")
        units.extend(Element("Unit", name=name) for name in sorted({each[3]["unit"] for each in VARIABLES.values()}))
        root.insert(1, units)
        return root
