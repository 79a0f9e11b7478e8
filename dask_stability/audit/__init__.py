"""How far would a model's predictions move with another training sample?"""
