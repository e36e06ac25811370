
def checksum(completions, **kwargs):
    return [sum(completion[0]["content"].encode()) % 7 / 3 for completion in completions]
