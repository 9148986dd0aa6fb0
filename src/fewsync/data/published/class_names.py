"""Class names in label order, for the data sets whose files may not name their classes."""

import string


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


DIGITS = tuple(string.digits)
FEMNIST = tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase)
CELEBA = ("not smiling", "smiling")
SHAKESPEARE = tuple(
    "\n !\"&'(),-.0123456789:;>?ABCDEFGHIJKLMNOPQRSTUVWXYZ[]abcdefghijklmnopqrstuvwxyz}"
)
FASHION_MNIST = _names(
    "T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot"
)
CIFAR_10 = _names("airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck")
CIFAR_100 = _names(
    """
    apple, aquarium_fish, baby, bear, beaver, bed, bee, beetle, bicycle, bottle,
    bowl, boy, bridge, bus, butterfly, camel, can, castle, caterpillar, cattle,
    chair, chimpanzee, clock, cloud, cockroach, couch, crab, crocodile, cup, dinosaur,
    dolphin, elephant, flatfish, forest, fox, girl, hamster, house, kangaroo, keyboard,
    lamp, lawn_mower, leopard, lion, lizard, lobster, man, maple_tree, motorcycle, mountain,
    mouse, mushroom, oak_tree, orange, orchid, otter, palm_tree, pear, pickup_truck, pine_tree,
    plain, plate, poppy, porcupine, possum, rabbit, raccoon, ray, road, rocket,
    rose, sea, seal, shark, shrew, skunk, skyscraper, snail, snake, spider,
    squirrel, streetcar, sunflower, sweet_pepper, table, tank, telephone, television, tiger,
    tractor, train, trout, tulip, turtle, wardrobe, whale, willow_tree, wolf, woman, worm
    """
)
