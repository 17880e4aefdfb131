-- @name sales
SELECT product, sum(quantity) AS sold, sum(quantity * price::DECIMAL(6, 2)) AS revenue
FROM read_csv(:data || '/orders.csv')
GROUP BY product
HAVING revenue >= :least_revenue
ORDER BY revenue DESC
