"""Whether a call's result is trained on, going by the code behind the call."""

import pytest

from composer_loopprof.auto.answers import is_trained_on
from composer_loopprof.auto.places import Place, Places

CASES = {
    "loss = model(generate())\nloss.backward()": True,
    "texts = generate()\ntop = [one for one in texts if one]\nfor one in top:\n model(one).backward()": True,
    "kept = []\ntexts = generate()\nkept.append(texts)\nmodel(kept).backward()": True,
    "def play():\n texts = generate()\n return texts, 1\ntexts, _ = play()\nmodel(texts).backward()": True,
    "texts = generate()\nstr(texts)\nmodel(1).backward()": False,
    "out = generate()\nout = model(1)\nout.backward()": False,
    "texts = generate()\nif texts:\n loss = model(1)\nloss.backward()": False,
    "def show():\n str(generate())\nshown = show()\nmodel(shown).backward()": False,
}


class Loss:
    def __init__(self, inputs):
        pass

    def backward(self):
        pass


@pytest.mark.parametrize("in_a_function", [False, True])
@pytest.mark.parametrize("code", CASES)
def test_a_result_is_followed_to_the_backward_pass(code, in_a_function):
    places = []

    def generate():
        places.append(Place(Places().here().calls[:-1]))
        return [1]

    text = "def main():\n " + code.replace("\n", "\n ") + "\nmain()" if in_a_function else code
    exec(text, {"generate": generate, "model": Loss})
    assert is_trained_on(places[0]) is CASES[code]
