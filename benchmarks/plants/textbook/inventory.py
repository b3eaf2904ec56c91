"""Echelon base stock: each site orders up to a level of all the stock at it, below it and on its way."""

SHOP_LEVEL = 120.0
WAREHOUSE_LEVEL = 220.0
FACTORY_LEVEL = 240.0


def act(obs, memory):
    shop = obs[2] + sum(obs[5:9]) - obs[1]
    warehouse = shop + obs[3] + sum(obs[9:13])
    factory = warehouse + obs[4]
    return [SHOP_LEVEL - shop, WAREHOUSE_LEVEL - warehouse, FACTORY_LEVEL - factory]
