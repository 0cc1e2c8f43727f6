"""What a model's code computes, and which of it our kernels can do in one call.

nodes, formulas, patterns, calls   the patterns, stated once over a graph of nodes
tracing, modules                   such a graph from a module's code, without running it
scopes, deferring, evaluating      from a block as it runs in eager mode
fx_nodes, inductor                 from a compiled graph
"""

from .._core.runtime import registry

registry.COMPILER_RULES.append(f"{__name__}.inductor")
