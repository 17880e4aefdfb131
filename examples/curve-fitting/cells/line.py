# @variant shape line
feature = lambda x: x
