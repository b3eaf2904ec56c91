import pytest


@pytest.fixture(autouse=True)
def only_slow_tests_start_processes(request):
    if not request.node.get_closest_marker("slow"):
        request.getfixturevalue("simulator_in_this_process")
