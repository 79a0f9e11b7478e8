"""How good is a bagged ensemble at every size, and which settings are best?"""
