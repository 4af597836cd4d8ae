import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from parts import loader, model_and_optimizer, show, update


def train(steps, model=None, optimizer=None):
    if model is None:
        model, optimizer = model_and_optimizer()
    for x in loader(steps):
        update(optimizer, model(x).sum())
    show(model)


def in_a_thread(*arguments):
    thread = threading.Thread(target=train, args=arguments)
    thread.start()
    thread.join()


if sys.argv[1] == "built_there":
    in_a_thread(12)
elif sys.argv[1] == "looked_at":
    parts = model_and_optimizer()
    print(parts[0](next(iter(loader(1)))).shape)
    in_a_thread(12, *parts)
elif sys.argv[1] == "one_after_another":
    in_a_thread(4)
    in_a_thread(4, *model_and_optimizer())
    train(4)
else:
    with ThreadPoolExecutor(1) as pool:
        pool.submit(train, 12).result()
print([thread.name for thread in threading.enumerate() if "Dummy" in thread.name])
