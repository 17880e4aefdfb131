least_revenue = 20
