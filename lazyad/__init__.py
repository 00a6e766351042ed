from lazyad import ops, dispatch
from lazyad.graph.handles import *
from lazyad.dispatch.scope import trace
from lazyad.transforms.grad import grad, value_and_grad
from lazyad.transforms.check_grads import check_grads
from lazyad.extending import *
