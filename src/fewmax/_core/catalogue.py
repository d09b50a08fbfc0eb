"""The methods of a head that change its set of classes."""

from fewmax._core.table_head import TableHead


class Catalogue(TableHead):
    pass
