"""Nearest neighbours: ``search`` lists the near rows, and ``votes`` predicts from the lists."""
