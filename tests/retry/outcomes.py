def expect(outcome, status, text=""):
    assert outcome[0] == status and text in outcome[1], outcome[1]
