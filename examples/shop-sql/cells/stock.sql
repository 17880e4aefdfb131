-- @sql connection=shop
-- @after fill
-- @name stock
SELECT product, shelved FROM stock ORDER BY product
