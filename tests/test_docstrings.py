"""Every public function has a docstring in Optax's form."""

import inspect
import re

import pytest

import fcgd_optax

PUBLIC_OBJECTS = [getattr(fcgd_optax, name) for name in fcgd_optax.__all__]


def get_section_entries(obj, title):
    section = re.search(rf"(?s)\n{title}:\n(.*?)(\n\n|$)", inspect.getdoc(obj))[1]
    return re.findall(r"(?m)^ {4}\**(\w+): ", section)


@pytest.mark.parametrize("function", list(filter(inspect.isfunction, PUBLIC_OBJECTS)))
def test_function_documents_arguments_result_and_example(function):
    parameters = list(inspect.signature(function).parameters)
    assert get_section_entries(function, "Args") == parameters
    assert re.search(r"(?s)\nReturns:\n.*\nExamples:\n +>>> ", inspect.getdoc(function))


@pytest.mark.parametrize("state_class", list(filter(inspect.isclass, PUBLIC_OBJECTS)))
def test_state_class_documents_fields(state_class):
    assert get_section_entries(state_class, "Attributes") == list(state_class._fields)
