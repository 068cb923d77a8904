"""The models. Each draws a `Problem`, whose field takes the operations `m`, the time, the state and the values `p`."""
