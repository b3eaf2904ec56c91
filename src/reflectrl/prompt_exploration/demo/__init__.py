"""The `demo` task: a BabyAI room, and a small policy that was taught to misread one instruction."""
