-- @name short
SELECT product, sold - shelved AS missing
FROM sales JOIN stock USING (product)
WHERE sold > shelved
ORDER BY missing DESC
