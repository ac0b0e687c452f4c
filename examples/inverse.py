"""Saves a TensorFlow model, with its debug info, into saved_model/. docs/models.md looks into it."""

import tensorflow as tf


class Solver(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([2, 2])])
    def solve(self, x):
        gram = tf.matmul(x, x, transpose_a=True, name="gram")
        return tf.linalg.inv(gram, name="inverse")


if __name__ == "__main__":
    tf.saved_model.save(Solver(), "saved_model", options=tf.saved_model.SaveOptions(save_debug_info=True))
