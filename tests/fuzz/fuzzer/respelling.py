"""Writes a script's kernel in another way that means the same."""

import ast
import random

_COMMUTATIVE = (ast.Add, ast.Mult, ast.BitAnd, ast.BitOr, ast.BitXor)
_MIRRORED = {
    ast.Lt: ast.Gt,
    ast.Gt: ast.Lt,
    ast.LtE: ast.GtE,
    ast.GtE: ast.LtE,
    ast.Eq: ast.Eq,
    ast.NotEq: ast.NotEq,
}


def respelled(script, seed):
    module = ast.parse(script)
    for function in (node for node in module.body if isinstance(node, ast.FunctionDef)):
        _Respell(random.Random(seed)).visit(function)
    return ast.unparse(module)


class _Respell(ast.NodeTransformer):
    def __init__(self, generator):
        self.generator = generator

    def visit(self, node):
        called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None
        if called == "scan":
            return node  # its combining function is compiled as it is written
        self.generic_visit(node)
        if self.generator.random() < 0.4:
            return node
        match node:
            case ast.BinOp(op=op) if isinstance(op, _COMMUTATIVE) and not isinstance(
                node.left, ast.List | ast.Tuple
            ):
                node.left, node.right = node.right, node.left
            case ast.BinOp(op=ast.Sub(), right=ast.Constant(value=float())):
                node.op, node.right = ast.Add(), ast.UnaryOp(ast.USub(), node.right)
            case ast.Compare(ops=[op], comparators=[right]):
                node.left, node.ops, node.comparators = right, [_MIRRORED[type(op)]()], [node.left]
            case ast.Call(args=[a, b]) if called in ("maximum", "minimum"):
                node.args = [b, a]
            case ast.Call(args=[ast.Compare() as condition, a, b]) if called == "where":
                node.args = [ast.UnaryOp(ast.Invert(), condition), b, a]
        return node
