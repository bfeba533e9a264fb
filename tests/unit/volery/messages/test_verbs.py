from volery.messages import verbs
from volery.wire import Message


def test_every_verb_finds_its_models():
    declared = [verb for verb in vars(verbs).values() if isinstance(verb, verbs.Verb)]

    assert set(verbs.VERBS.values()) < set(declared)
    for verb in declared:
        assert issubclass(verb.request, Message)
        assert issubclass(verb.reply, Message | bytes)
