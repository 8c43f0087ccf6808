"""Two workers prefetch batches of 48 MiB, which is more than /dev/shm holds."""

import numpy
import paddle


class Images(paddle.io.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return numpy.ones((3, 512, 512), "float32")


if __name__ == "__main__":
    assert sum(len(batch) for batch in paddle.io.DataLoader(Images(), batch_size=16, num_workers=2)) == 96
